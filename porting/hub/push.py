"""Sending a finished folder to the Hub in one commit."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from porting.errors import BadInput, EnvironmentFailure, cause_of
from porting.folders import Folder
from porting.hub.card import is_generated
from porting.hub.retry import retried
from porting.options import Options
from porting.publishable import TOKEN, publishable

SIDE_FILES = (
    r"(\w+_)?config\.json|port_report\.json|model\.safetensors\.index\.json|tokenizer\.(json|model)|vocab\.(json|txt)"
    r"|merges\.txt|\w+\.(model|spm|py|jinja|png|jpg)|special_tokens_map\.json|added_tokens\.json|chat_template\.json"
    r"|[A-Z_]+(\.md|\.txt)?"
)
STALE_WEIGHTS = re.compile(
    r"(model|pytorch_model|tf_model|flax_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?"
    r"|adapter_config\.json"
)
OVERRIDE_A_TOKENIZER = ("special_tokens_map.json", "added_tokens.json")
FILES_AT_ONCE = 5


@dataclass(frozen=True)
class Destination:
    repo: str
    is_private: bool
    options: Options

    @classmethod
    def open(cls, repo: str, options: Options) -> Destination:
        """Make sure that the push can succeed, before the long work."""
        try:
            validate_repo_id(repo)
        except ValueError as error:
            raise BadInput(f"{repo!r} is no repo id: {cause_of(error)}") from error
        if not get_token():
            raise EnvironmentFailure("Pushing needs a token. Log in with `hf auth login`, or set HF_TOKEN.")
        api = HfApi()

        def prepare() -> Destination:
            full = api.create_repo(repo, private=options.private is not False, exist_ok=True).repo_id
            if not options.create_pr:  # anyone may open a pull request
                api.auth_check(full, write=True)
            return cls(full, bool(api.repo_info(full).private), options)

        destination = retried(f"Getting write access to {repo}", prepare)
        if options.private and not destination.is_private:
            raise BadInput(
                f"{destination.repo} is public, so --private cannot hold. Make it private there, or choose another."
            )
        return destination

    def push(self, folder: Path, weights: list[str]) -> str:
        """The address of the commit or the pull request."""
        contents = {name: folder / name for name in weights} | _side_files(folder)
        return retried(f"Pushing to {self.repo}", _Push(self, contents).attempt)


def _side_files(folder: Path) -> dict[str, Path | bytes]:
    files: dict[str, Path | bytes] = {}
    secret = (get_token() or "").encode()
    for found in Folder(folder).files_like(SIDE_FILES):
        name = Folder(folder).confined(found[0])
        content = (folder / name).read_bytes()
        if name.endswith("config.json") and (clean := publishable(values := Folder(folder).settings(name))) != values:
            content = json.dumps(clean, indent=2).encode()
        if (len(secret) > 12 and secret in content) or TOKEN.search(content.decode("latin-1")):
            raise BadInput(f"{folder / name} holds an access token. Remove it, then push again.")
        files[name] = content if name.endswith("config.json") else folder / name
    return files


class _Push:
    def __init__(self, destination: Destination, contents: dict[str, Path | bytes]) -> None:
        self.repo, self.options, self.contents = destination.repo, destination.options, contents
        self.api = HfApi()
        self.request: Any = None

    def _spares_card(self, remote: set[str], commit: str | None) -> bool:
        ours = self.contents.get("README.md")
        if (
            "README.md" not in remote
            or not isinstance(ours, Path)
            or not is_generated(ours.read_text("utf-8", "replace"))
        ):
            return False
        return not is_generated(
            Path(self.api.hf_hub_download(self.repo, "README.md", revision=commit)).read_text("utf-8", "replace")
        )

    def attempt(self) -> str:
        """Starts from the repo as it is now, so a repeat after a lost answer finds nothing left to do."""
        api, repo, options = self.api, self.repo, self.options
        message, revision = options.commit_message or "Upload a model converted with port-model", options.branch
        if options.create_pr and not revision:
            self.request = self.request or api.create_pull_request(repo, message)
            revision = self.request.git_reference
        elif revision and not options.create_pr and not revision.startswith("refs/"):
            api.create_branch(repo, branch=revision, exist_ok=True)
        opens_request = options.create_pr and not self.request
        info = api.model_info(repo, revision=revision)
        remote = {file.rfilename for file in info.siblings or ()}
        spared = {"README.md"} if self._spares_card(remote, info.sha) else set()
        stale = [
            name
            for name in sorted(remote - self.contents.keys())
            if STALE_WEIGHTS.fullmatch(name) or (name in OVERRIDE_A_TOKENIZER and "tokenizer.json" in self.contents)
        ]
        sizes = {
            name: len(c) if isinstance(c, bytes) else c.stat().st_size
            for name, c in self.contents.items()
            if name not in spared
        }
        names, additions = list(sizes), []
        for first in range(0, len(names), FILES_AT_ONCE):
            options.tell("Uploading", sum(sizes[name] for name in names[:first]), sum(sizes.values()))
            batch = [CommitOperationAdd(name, self.contents[name]) for name in names[first : first + FILES_AT_ONCE]]
            api.preupload_lfs_files(repo, batch, revision=revision, create_pr=opens_request)
            additions += batch
        commit = api.create_commit(
            repo,
            [*additions, *map(CommitOperationDelete, stale)],
            commit_message=message,
            revision=revision,
            create_pr=opens_request,
            parent_commit=info.sha,
        )
        return self.request.url if self.request else commit.pr_url or commit.commit_url
