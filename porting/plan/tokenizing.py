"""The tokenizer that goes with a checkpoint. Its files are read once, however many drafts are made."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from porting.checkpoint import Checkpoint
from porting.checkpoint.settings import first_class
from porting.errors import BadInput, MapError
from porting.inputs import Inputs
from porting.rules import Facts, Tokens
from porting.rules.provenance import Basis, Fact
from porting.storage import File
from porting.tokenizer import Hints, OutputTokenizer, SourceTokenizer, assemble, find_tokenizer, gguf_tokenizer


@dataclass(frozen=True)
class Tokenizing:
    tokenizer: OutputTokenizer | None = None
    own_files: Mapping[str, File] = field(default_factory=dict)
    assumptions: Mapping[str, Fact] = field(default_factory=dict)
    problems: tuple[str, ...] = ()


class TokenizerFinder:
    def __init__(self, inputs: Inputs, looks_beside_source: bool) -> None:
        self._inputs = inputs
        self._looks_beside_source = looks_beside_source
        self._has_looked = False
        self._source: SourceTokenizer | None = None
        self._assembled: list[tuple[Tokens, OutputTokenizer]] = []

    def for_checkpoints(self, checkpoints: list[Checkpoint], settled: Mapping[str, Fact]) -> Tokenizing:
        """The result comes first, then its bases. The first that has a map says what its code adds."""
        try:
            return self._tokenizing(checkpoints, settled)
        except MapError:
            raise
        except BadInput as error:
            return Tokenizing(problems=tuple(error.problems))

    def _tokenizing(self, checkpoints: list[Checkpoint], settled: Mapping[str, Fact]) -> Tokenizing:
        mapped = next((checkpoint for checkpoint in checkpoints if checkpoint.dialect), None)
        facts = mapped.facts(settled) if mapped else None
        if not self._has_looked:
            self._source = self._find(_architecture_name(checkpoints[0], facts))
            self._has_looked = True
        if self._source is None:
            return Tokenizing()
        if not (mapped and mapped.dialect and facts):
            return Tokenizing(self._with_tokens(self._source, Tokens()), self._source.own_files)
        tokenizer = self._with_tokens(self._source, mapped.dialect.tokens_for(facts))
        assumptions = {key: fact for key, fact in facts.used.items() if fact.basis is Basis.ASSUMED}
        return Tokenizing(tokenizer, self._source.own_files, assumptions)

    def _find(self, architecture: str) -> SourceTokenizer | None:
        inputs = self._inputs
        hints = Hints(architecture, inputs.base.raw.tokenizer_settings)
        if location := inputs.tokenizer:
            found = find_tokenizer([location.folder], location.file, hints)
            if found is None:
                raise BadInput(
                    f"--tokenizer {location}: there is no tokenizer.json, tokenizer.model or vocabulary here."
                )
            return found
        if not self._looks_beside_source:
            return None
        found, base = find_tokenizer(inputs.side_folders, None, hints), inputs.base
        if found or base.raw.vocabulary is None:
            return found
        return gguf_tokenizer(base.label, base.raw.vocabulary)

    def _with_tokens(self, source: SourceTokenizer, tokens: Tokens) -> OutputTokenizer:
        for known, tokenizer in self._assembled:
            if known == tokens:
                return tokenizer
        tokenizer = assemble(source, tokens)
        self._assembled.append((tokens, tokenizer))
        return tokenizer


def _architecture_name(checkpoint: Checkpoint, facts: Facts | None) -> str:
    """As far as it can be told before the tokenizer is known. What is wrong with it is reported later."""
    if facts is None:
        return first_class(checkpoint.settings.config.get("architectures"))
    try:
        return str(facts["architecture"])
    except BadInput:
        return ""
