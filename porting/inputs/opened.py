"""The inputs of one job, once they are open."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath

from porting import maps
from porting.checkpoint import Checkpoint, Level, Settings, join_ranks
from porting.files import inventory
from porting.findings import Input, InputFile
from porting.inputs.locating import inside, locate
from porting.integrity import refuse_doubles, refuse_unfilled_ends
from porting.options import Options, PathLike
from porting.overlays.stack import Overlays
from porting.rules import Dialect
from porting.sources import read_source
from porting.sources.base import RawCheckpoint, Request
from porting.storage import File, Folder, Location
from porting.storage.file import REMOTE_THREADS
from porting.unknown_settings import UnknownSettings


@dataclass
class Inputs:
    options: Options
    reads_values: bool
    """False for `inspect`, which looks at names and shapes alone."""
    base: Checkpoint = field(init=False)
    overlays: Overlays = field(default_factory=Overlays)
    given_dialect: Dialect | None = None
    tokenizer: Location | None = None
    config_folder: Folder | None = None
    side_folders: list[Folder] = field(default_factory=list)
    """Where a tokenizer or a generation config may lie, the most specific first."""
    locations: dict[str, Location] = field(default_factory=dict)
    """By role, as are the checkpoints."""
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    adapter_roles: list[str] = field(default_factory=list)
    """`lora`, `lora 2` and so on, in the order in which they apply."""
    other_paths: list[PurePath] = field(default_factory=list)
    """What else the job reads, which an output must never replace."""
    carried: dict[str, File] = field(default_factory=dict)
    left_behind: dict[PurePath, str] = field(default_factory=dict)
    """The reasons that a file's name does not give."""
    unknown_settings: UnknownSettings = field(default_factory=UnknownSettings)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def dialects(self) -> list[Dialect]:
        return [self.given_dialect, *maps.installed()] if self.given_dialect else maps.installed()

    @property
    def raw(self) -> list[RawCheckpoint]:
        return [checkpoint.raw for checkpoint in self.checkpoints.values()]

    @property
    def described(self) -> list[Input]:
        formats = {role: checkpoint.raw.description for role, checkpoint in self.checkpoints.items()}
        return [
            Input(role, location.label, formats.get(role, ""), location.repo, location.revision)
            for role, location in self.locations.items()
        ]

    @property
    def threads(self) -> int:
        """A thread that reads from a bucket mostly waits."""
        is_remote = any(file.is_remote for raw in self.raw for file in raw.files[:1])
        return max(self.options.threads, REMOTE_THREADS) if is_remote else self.options.threads

    @property
    def used_files(self) -> set[PurePath]:
        """One folder may serve in two roles."""
        return {path for location in self.locations.values() for path in location.folder.opened}

    @property
    def given_paths(self) -> list[PurePath]:
        return [location.folder.path / (location.file or "") for location in self.locations.values()]

    def list_files(self, carried: Mapping[str, File]) -> list[InputFile]:
        used, carried_paths = self.used_files, {file.path for file in carried.values()}
        return [
            entry
            for role, location in self.locations.items()
            for entry in inventory(role, location, used, carried_paths, self.left_behind)
        ]

    def new_adapter_role(self) -> str:
        number = len(self.adapter_roles) + 1
        self.adapter_roles.append("lora" if number == 1 else f"lora {number}")
        return self.adapter_roles[-1]

    def locate(self, role: str, given: PathLike | Location) -> Location:
        if isinstance(given, Location):
            self.locations[role] = given
            return given
        options, is_source = self.options, role == "source"
        location = locate(given, options.revision if is_source else None, self.reads_values, options.progress)
        if is_source and options.subfolder:
            location = inside(location, options.subfolder)
        self.locations[role] = location
        return location

    def read(self, role: str, given: Settings | None = None, tag: str | None = None) -> Checkpoint:
        """`given` has what the options say about it."""
        given = given or Settings()
        location, config = self.locations[role], self.locations.get("config")
        request = Request(
            location.folder,
            location.file,
            side_folders=[],
            tag=tag,
            config=dict(given[Level.CONFIG_OPTION]) or None,
            wants_adapter=role in self.adapter_roles,
            verify=self.options.verify,
            config_folder=config.folder if config else None,
            dialects=self.dialects,
        )
        raw = read_source(request)
        if self.reads_values:
            refuse_doubles(raw.shares)
            if role != "delta":  # what was not trained has a delta of zeros
                refuse_unfilled_ends(tensor for rank in raw.ranks for tensor in rank.tensors.values())
        dialect = self.given_dialect if role == "source" else None
        drop = () if role == "vision tower" else self.options.drop
        self.checkpoints[role] = join_ranks(str(location), raw, given, dialect, drop)
        return self.checkpoints[role]
