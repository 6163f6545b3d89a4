"""The keywords of E2B's `Sandbox.create`, for the methods that pass them on."""

from typing import Any, cast

from e2b import ApiParams, SandboxLifecycle, SandboxNetworkOpts


class BasicOptions(ApiParams, total=False):
    timeout: int | None
    metadata: dict[str, str] | None
    envs: dict[str, str] | None
    allow_internet_access: bool | None
    cpu_count: int | None
    memory_mb: int | None


class CreateOptions(BasicOptions, total=False):
    network: SandboxNetworkOpts | None
    lifecycle: SandboxLifecycle | None
    volume_mounts: dict[str, Any] | None


def api_params(options: BasicOptions) -> ApiParams:
    """Those that say how the node is reached."""
    return cast(ApiParams, {key: value for key, value in options.items() if key in ApiParams.__annotations__})


def image_template(image: str) -> str:
    return image if "://" in image else f"docker://{image}"
