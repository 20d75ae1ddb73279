"""What a template's pickles may name. We run none of it, but the framework that loads the export does."""

import re
from collections.abc import Iterator
from typing import Any

from porting.containers.pickles import Global, Opaque

FRAMEWORK = r"((\w+\.)?megatron|deepspeed|nemo|transformer_engine|apex)(\.\w+)*"
"""Some forks keep Megatron inside a package of their own."""
DATA = re.compile(
    "|".join(
        [
            r"argparse\.Namespace|types\.SimpleNamespace|signal\.Signals|_io\.BytesIO|_codecs\.encode",
            r"(builtins|__builtin__)\.(set|frozenset|list|dict|tuple|bytes|bytearray|range|slice|complex|int|float)",
            r"collections\.(defaultdict|deque|Counter)|datetime\.(date|datetime|timedelta)|pathlib\.(_local\.)?\w*Path",
            r"numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar))",
            r"torch\.(device|bool|b?float\w+|u?int\d+)",
            rf"{FRAMEWORK}\.(enums\.[A-Z]\w+|[A-Z]\w*(Enum|Type|Backend|Mode|State|Diagnostic))",
        ]
    )
)
FRAMEWORKS_CLASS = re.compile(rf"{FRAMEWORK}\.\w+")
"""Harmless as an instance, which is given its attributes and is not constructed."""
ACTIVATION = re.compile(r"torch\.(nn\.functional|_C\._nn)\.(silu|gelu|relu)")


def unknown_names(saved: Any) -> Iterator[str]:
    pending, seen = [saved], set[int]()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Global) and not (DATA.fullmatch(value.name) or ACTIVATION.fullmatch(value.name)):
            yield value.name
        elif isinstance(value, Opaque):
            pending += [value.args, value.state, value.entries, value.items]
            if not (DATA.fullmatch(value.name) or (value.is_instance and FRAMEWORKS_CLASS.fullmatch(value.name))):
                yield value.name
