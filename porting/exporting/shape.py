"""The two ways to say which files an export has: those of a template, or those of a format."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from porting.checkpoint import Level
from porting.errors import BadInput
from porting.exporting.ordering import form_named, ordered, other_formats, variant_keys
from porting.exporting.template import Template
from porting.inputs import Inputs, open_inputs
from porting.options import Options
from porting.plan import Plan
from porting.plan.tokenizing import TokenizerFinder
from porting.rules import Choice
from porting.storage import Location
from porting.storage.folder import GrowingFolder
from porting.writer.frames import Frame

OWN_VOCABULARY = r"tokenizer\.model(\.v\d+)?|tekken\.json|.+\.tiktoken"


@dataclass(frozen=True)
class Shaped:
    frames: dict[str, Frame]
    label: str
    """Safe to publish."""
    about: str
    advice: str
    """For a model that does not fit."""
    loading: str
    entry: tuple[str, str | None] = (".", None)
    """The folder and the file by which the result is opened."""
    options: Options = field(default_factory=Options)
    given: Sequence[PurePath] = ()
    read: Sequence[PurePath] = ()

    def opened_in(self, folder: Path, source: Plan) -> Inputs:
        """Files that record no settings get SOURCE's config, which is what their framework will be given."""
        location = Location(GrowingFolder(folder / self.entry[0]), self.entry[1], self.label)
        inputs = open_inputs(location, self.options, reads_values=False)
        base, settings = inputs.base, inputs.base.settings
        if base.raw.settings is None and not settings.config:
            inputs.base = replace(base, settings=settings.with_level(Level.CONFIG_OPTION, source.config))
        return inputs


class To:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._form = form_named(str(options.to))
        self.own_keys = variant_keys(self._form)

    def shaped(self, source: Plan) -> Shaped:
        files, name = ordered(self._form, source, self._options), self._form.name
        advice = other_formats(self._form, source.architecture.name)
        advice += " Where the model allows it, --set changes a setting."
        return Shaped(files.frames, name, f"--to {name}", advice, files.loading)


class Like:
    def __init__(self, options: Options) -> None:
        if options.tensor_parallel or options.pipeline_parallel or options.expert_parallel:
            raise BadInput("--like takes the ranks from its checkpoint. To choose them, use --to.")
        assert options.like
        self._options = options
        inputs = open_inputs(options.like, Options(), names_stay=True, reads_values=False)
        self._template = Template(inputs, options.trust_remote_code)
        base = self._template.inputs.base
        assert base.dialect
        self._facts = {
            *base.dialect.facts,
            *(key for key, entry in base.dialect.config.items() if isinstance(entry, Choice)),
        }
        self.own_keys = self._facts | (base.settings.names & set(options.ignore_setting))

    def _vocabulary_files(self, source: Plan) -> dict[str, Frame]:
        """The framework's own form of the tokenizer, unless SOURCE has another one."""
        inputs, ours = self._template.inputs, source.files.tokenizer
        homes = [folder for folder in inputs.side_folders if folder.files_like(OWN_VOCABULARY)]
        if not homes:
            return {}
        if ours:
            theirs = TokenizerFinder(inputs, True).for_checkpoints([inputs.base], {}).tokenizer
            if theirs is None or theirs.vocabulary != ours.vocabulary:
                return {}
        return {
            found[0]: [homes[0].content(homes[0].confined(found[0]))] for found in homes[0].files_like(OWN_VOCABULARY)
        }

    def shaped(self, source: Plan) -> Shaped:
        template, options = self._template, self._options
        location, recorded = template.location, template.inputs.base.settings.names
        own_options = Options(
            set={key: value for key, value in options.set.items() if key in self._facts},
            ignore_setting=[name for name in options.ignore_setting if name in recorded],
        )
        return Shaped(
            template.frames() | self._vocabulary_files(source),
            location.label,
            f"--like {location}",
            "Give a checkpoint of the same model, or use --to.",
            f"Load it as you load {location.label}, but without optimizer state.",
            (template.name_of(location.folder.path), location.file),
            own_options,
            template.inputs.given_paths,
            list(template.inputs.used_files),
        )
