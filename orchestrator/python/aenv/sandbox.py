"""E2B's `Sandbox`, with what aenv adds."""

import builtins
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Self, Unpack, cast

import e2b
from e2b import ApiParams, ConnectionConfig, SnapshotInfo

from . import calls, groups
from .calls import Saved
from .models import After, Checkpoint, CheckpointPolicy, LineageItem, NetworkLog, RecordingMode
from .mounts import Mount, create
from .options import BasicOptions, CreateOptions, api_params, image_template
from .snapshot import Snapshot


class Sandbox(e2b.Sandbox):
    """`create`, `connect` and `fork` give this class too."""

    @classmethod
    def from_image(cls, image: str, **options: Unpack[CreateOptions]) -> Self:
        """Starts an image, such as `python:3.12`, with no build."""
        return cls.create(image_template(image), **options)

    @classmethod
    def with_mounts(
        cls, template: Saved, mounts: Mapping[str, Mount], **options: Unpack[BasicOptions]
    ) -> Self:
        """Starts a sandbox that has snapshots' files at these paths, as a grader needs."""
        params = api_params(options)
        sandbox_id = create(template, mounts, options).send(ConnectionConfig(**params))
        return cast(Self, cls.connect(sandbox_id, timeout=options.get("timeout"), **params))

    @classmethod
    def with_recording(
        cls, template: Saved, name: str, mode: RecordingMode, **options: Unpack[BasicOptions]
    ) -> Self:
        """Starts a sandbox whose HTTP exchanges, and its forks', are recorded or replayed."""
        params = api_params(options)
        sandbox_id = calls.create_with_recording(template, name, mode, options).send(
            ConnectionConfig(**params)
        )
        return cast(Self, cls.connect(sandbox_id, timeout=options.get("timeout"), **params))

    @classmethod
    def group(
        cls, source: e2b.Sandbox | Saved, size: int, *, wait: float = 600, **options: Unpack[CreateOptions]
    ) -> AbstractContextManager[groups.Group[Self]]:
        """Starts `size` sandboxes in the state of `source`, and kills them and their forks at the end.

        If the node has no room for all, it tries again for `wait` seconds, and then raises
        `RateLimitException`.
        """
        return groups.run(cls, source, groups.Plan(source, size, wait, options))

    def checkpoint(self, **opts: Unpack[ApiParams]) -> Checkpoint:
        """Takes a checkpoint now."""
        return calls.take_checkpoint(self.sandbox_id).send(self._config(opts))

    def inspect(self, **opts: Unpack[ApiParams]) -> Snapshot:
        """Takes a checkpoint, through which its files can be read as they are now, without trusting it."""
        return Snapshot(self.checkpoint(**opts), **self.connection_config.get_api_params(**opts))

    def checkpoints(self, **opts: Unpack[ApiParams]) -> builtins.list[Checkpoint]:
        """Its checkpoints, oldest first."""
        return calls.list_checkpoints(self.sandbox_id).send(self._config(opts))

    def configure_checkpoints(
        self, *, after: After | None = None, keep: int | None = None, **opts: Unpack[ApiParams]
    ) -> CheckpointPolicy:
        """With `after="command"`, it takes one after each command and each write of a file."""
        return calls.configure_checkpoints(self.sandbox_id, after, keep).send(self._config(opts))

    def promote(
        self, checkpoint: Checkpoint | str, name: str | None = None, **opts: Unpack[ApiParams]
    ) -> SnapshotInfo:
        """Makes a checkpoint a snapshot, which stays until it is deleted."""
        return calls.promote(checkpoint, name).send(self._config(opts))

    def rewind(
        self, to: Saved | int, *, timeout: int | None = None, volumes: bool = False, **opts: Unpack[ApiParams]
    ) -> None:
        """Puts it back to a checkpoint, the number of a step, a snapshot or a template.

        `timeout` gives it a new lifetime. With `volumes`, those go back too.
        """
        if isinstance(to, int):
            to = calls.at_step(self.checkpoints(**opts), to)
        calls.rewind(self.sandbox_id, to, timeout, volumes).send(self._config(opts))

    @classmethod
    def lineage(cls, **opts: Unpack[ApiParams]) -> builtins.list[LineageItem]:
        """The node's templates, snapshots, checkpoints and sandboxes, oldest first."""
        return calls.lineage().send(ConnectionConfig(**opts))

    def ancestors(self, **opts: Unpack[ApiParams]) -> builtins.list[LineageItem]:
        """What it descends from, nearest first."""
        return calls.ancestors(calls.lineage().send(self._config(opts)), self.sandbox_id)

    def network_log(self, **opts: Unpack[ApiParams]) -> NetworkLog:
        """What it has looked up and connected to, allowed or denied."""
        return calls.network_log(self.sandbox_id).send(self._config(opts))

    def _config(self, opts: ApiParams) -> ConnectionConfig:
        return ConnectionConfig(**self.connection_config.get_api_params(**opts))
