"""Environment servers: configure, start, watch and stop them, and collect rollouts from them."""

from rollscope.core.errors import require

# Every module here needs the extra, so one check covers every command.
for _module in ("httpx", "omegaconf", "psutil", "setproctitle", "starlette", "uv", "uvicorn"):
    require(_module, extra="servers")
