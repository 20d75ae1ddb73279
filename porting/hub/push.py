"""Sending a model's files to the Hub in one commit."""

import io
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from porting.errors import BadInput, EnvironmentFailure, cause_of
from porting.hub.card import brought_up_to_date, is_generated
from porting.hub.retry import retried
from porting.model_files import CARD, is_loaded
from porting.options import Options
from porting.report import FILE_NAME, Report
from porting.storage import File
from porting.storage.file import RawStream

DEFAULT_BRANCH = "main"
Contents = Mapping[str, File | bytes]


@dataclass(frozen=True)
class InputRepo:
    repo: str
    commit: str | None
    branch: str | None = None


def check_can_push(repo: str) -> None:
    """What can be told without the network."""
    try:
        validate_repo_id(repo)
    except ValueError as error:
        raise BadInput(f"{repo!r} is no repo id: {cause_of(error)}") from error
    if not get_token():
        raise EnvironmentFailure("Pushing needs a token. Log in with `hf auth login`, or set HF_TOKEN.")


@dataclass(frozen=True)
class Destination:
    repo: str
    is_private: bool
    options: Options

    @classmethod
    def open(cls, repo: str, options: Options, inputs: Iterable[InputRepo]) -> Destination:
        """Make sure that the push can succeed, before the long work. This makes the repo."""
        check_can_push(repo)
        api = HfApi()

        def prepare() -> Destination:
            full = api.create_repo(repo, private=options.private is not False, exist_ok=True).repo_id
            if not options.create_pr:  # anyone may open a pull request
                api.auth_check(full, write=True)
            return cls(full, bool(api.repo_info(full).private), options)

        destination = retried(f"Getting write access to {repo}", prepare, options.progress)
        if options.private and not destination.is_private:
            raise BadInput(
                f"{destination.repo} is public, so --private cannot hold. Make it private there, or choose another."
            )
        if not (options.overwrite or options.create_pr):
            for entry in inputs:
                destination._spare(entry)
        return destination

    def _spare(self, entry: InputRepo) -> None:
        if entry.repo.lower() != self.repo.lower():
            return
        branch = self.options.branch or DEFAULT_BRANCH

        def head() -> str | None:
            try:
                return HfApi().model_info(self.repo, revision=branch).sha
            except RevisionNotFoundError:
                return None

        was_pinned = entry.branch is not None and str(entry.commit).startswith(entry.branch)
        input_branch = DEFAULT_BRANCH if was_pinned else entry.branch or DEFAULT_BRANCH
        if branch == input_branch or retried(f"Looking at {self.repo}", head, self.options.progress) == entry.commit:
            raise BadInput(
                f"The branch {branch} of {self.repo} is one of the inputs, and the push would replace its files. "
                "Choose another repo or --branch, use --create-pr, or pass --overwrite."
            )

    def push(self, contents: Contents, report: Report) -> Pushed:
        return retried(f"Pushing to {self.repo}", _Push(self, contents, report).attempt, self.options.progress)


@dataclass(frozen=True)
class Pushed:
    url: str
    """Of the commit or the pull request."""
    removed: list[str]


@dataclass
class _Meter:
    """Counts each byte once, though the client reads some again."""

    options: Options
    total: int
    reached: dict[str, int] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def reach(self, name: str, position: int) -> None:
        with self.lock:
            self.reached[name] = max(position, self.reached.get(name, 0))
            self.options.tell("Uploading", sum(self.reached.values()), self.total)


class _MeteredStream(RawStream):
    def __init__(self, name: str, file: File, meter: _Meter) -> None:
        super().__init__(file)
        self._name, self._meter = name, meter

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = super().readinto(buffer)
        self._meter.reach(self._name, self.position)
        return count


def _addition(name: str, content: File | bytes, meter: _Meter) -> CommitOperationAdd:
    if isinstance(content, bytes):
        return CommitOperationAdd(name, content)
    # Made from a path, it is hashed only if the protocol needs that. Sent from our stream, it shows its progress.
    addition = CommitOperationAdd(name, Path(content.path))
    addition.path_or_fileobj = io.BufferedReader(_MeteredStream(name, content, meter), 1 << 20)
    return addition


class _Push:
    def __init__(self, destination: Destination, contents: Contents, report: Report) -> None:
        self.repo, self.options, self.contents, self.report = destination.repo, destination.options, contents, report
        self.message = self.options.commit_message or "Upload a model converted with port-model"
        self.api = HfApi()
        self.earlier_requests: set[int] | None = None
        self.removed: list[str] = []

    def _own_request(self) -> str | None:
        """The pull request that an earlier attempt opened, if only its answer was lost."""
        requests = list(
            self.api.get_repo_discussions(self.repo, discussion_type="pull_request", discussion_status="open")
        )
        if self.earlier_requests is None:
            self.earlier_requests = {request.num for request in requests}
        new = [request for request in requests if request.num not in self.earlier_requests]
        if not new:
            return None
        author = self.api.whoami()["name"]
        return next((r.git_reference for r in new if (r.title, r.author) == (self.message, author)), None)

    def _with_their_card(self, remote: set[str], commit: str | None) -> Contents:
        """A card that someone wrote on the Hub wins over a generated one."""
        ours = self.contents.get(CARD)
        is_edited = isinstance(ours, bytes) and not is_generated(ours.decode(errors="replace"))
        if CARD not in remote or is_edited:
            return self.contents
        theirs = Path(self.api.hf_hub_download(self.repo, CARD, revision=commit)).read_bytes().decode(errors="replace")
        if is_generated(theirs) and ours:
            return self.contents
        updated = brought_up_to_date(theirs, self.report, self.repo)
        others = {name: content for name, content in self.contents.items() if name != CARD}
        return others if updated == theirs else others | {CARD: updated.encode()}

    def attempt(self) -> Pushed:
        """Starts from the repo as it is now, so a repeat after a lost answer finds nothing left to do."""
        api, repo, options = self.api, self.repo, self.options
        request = self._own_request() if options.create_pr else None
        revision = request or options.branch
        if revision and not options.create_pr and not revision.startswith("refs/"):
            api.create_branch(repo, branch=revision, exist_ok=True)
        info = api.model_info(repo, revision=revision)
        remote = {file.rfilename for file in info.siblings or ()}
        contents = self._with_their_card(remote, info.sha)
        stale = [name for name in sorted(remote - contents.keys()) if is_loaded(name) or name == FILE_NAME]
        self.removed = stale or self.removed
        meter = _Meter(options, sum(content.size for content in contents.values() if isinstance(content, File)))
        # A pull request that is opened apart from its commit is a draft, which cannot be merged.
        commit = api.create_commit(
            repo,
            [
                *(_addition(name, content, meter) for name, content in contents.items()),
                *map(CommitOperationDelete, stale),
            ],
            commit_message=self.message,
            revision=revision,
            create_pr=options.create_pr and not request,
            parent_commit=info.sha,
        )
        options.tell("Uploading", meter.total, meter.total)
        if request:
            return Pushed(f"{api.endpoint}/{repo}/discussions/{request.rpartition('/')[2]}", self.removed)
        return Pushed(commit.pr_url or commit.commit_url, self.removed)
