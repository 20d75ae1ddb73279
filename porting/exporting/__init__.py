"""The way back: from a plan to a framework's own files.

The files are first laid out with holes for their values, and opened as any checkpoint is. The plan of that hollow
checkpoint is then run backwards. Each format that `--to` writes is a module of this package with FORMS.
"""
