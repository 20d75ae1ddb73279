"""While it builds or loads a model, transformers patches torch and itself for all threads. So we do one at a time."""

import threading

ONE_MODEL_AT_A_TIME = threading.RLock()
