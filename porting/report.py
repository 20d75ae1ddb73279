"""The result of every command, and the content of `port_report.json`."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from porting.errors import BadInput, reading
from porting.findings import FORMAT_VERSION, Check, Difference, Findings, Input, InputFile, TensorEntry, Value
from porting.publishable import is_private, publishable, redacted, redacted_secrets

FILE_NAME = "port_report.json"
OF_ONE_RUN = ("output", "pushed_to", "resumed_shards")
ONLY_IF_FILLED = ("files", "ignored_settings", "digests", "differences")


@dataclass
class Report(Findings):
    def publishable(self) -> Report:
        """Without secrets and local paths, which may have come with a config or a name."""
        config = {
            key: replace(value, value=publishable({key: value.value})[key], how=redacted(value.how))
            for key, value in self.config.items()
            if not is_private(key, value.value)
        }
        return replace(
            self,
            inputs=[replace(entry, name=redacted(entry.name), format=redacted(entry.format)) for entry in self.inputs],
            checks=[replace(check, detail=redacted(check.detail)) for check in self.checks],
            notes=[redacted(note) for note in self.notes],
            config=config,
            files=[replace(entry, name=redacted_secrets(entry.name)) for entry in self.files],
        )

    def to_json(self, stored: bool = False) -> str:
        values = dict(vars(self))
        if stored:
            left_out = [*OF_ONE_RUN, *(key for key in ONLY_IF_FILLED if not values[key])]
            values = {key: value for key, value in values.items() if key not in left_out}
        return json.dumps(values, indent=1, default=asdict) + "\n"

    @classmethod
    def load(cls, path: str | Path) -> Report:
        """Read a `port_report.json`, or the one in a folder."""
        path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        with reading(path, "a port-model report"):
            return cls.parse(path.read_text(encoding="utf-8-sig"), path)

    @classmethod
    def parse(cls, text: str, path: object) -> Report:
        with reading(path, "a port-model report"):
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise BadInput(f"{path}: a later release of port-model wrote it. Upgrade port-model.")
            report = cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})
            report.inputs = [Input(**entry) for entry in values["inputs"]]
            report.files = [InputFile(**entry) for entry in values.get("files", ())]
            report.checks = [Check(**entry) for entry in values["checks"]]
            report.config = {key: Value(**entry) for key, entry in values["config"].items()}
            report.tensors = {key: TensorEntry(**entry) for key, entry in values["tensors"].items()}
            report.differences = {key: Difference(**entry) for key, entry in values.get("differences", {}).items()}
            return report
