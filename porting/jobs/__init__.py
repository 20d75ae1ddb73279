"""Each command, from the first file to the last. The Python API and the command line both call these."""
