"""`thinktrim serve`: opens the run, starts its engine, and answers until it is stopped."""

import asyncio
import gc
import os
import signal
import socket
from contextlib import closing, suppress

import uvicorn

from thinktrim.configs.serve import KEY_VARIABLE, ServeConfig
from thinktrim.errors import UserError
from thinktrim.serve.app import make_app
from thinktrim.serve.backends import Backend, load_backend
from thinktrim.serve.guard import Guard, listen
from thinktrim.serve.service import Service, open_run


def main(config: ServeConfig) -> None:
    key = config.api_key or os.environ.get(KEY_VARIABLE)
    with listen(config.host, config.port, key) as listener, suppress(KeyboardInterrupt):
        service = open_run(config)
        # Either signal unwinds to here, so that the engine's process is never left behind.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with closing(load_backend(service, config)) as backend:
            Server(service, backend, key).run([listener])


class Server(uvicorn.Server):
    """Starts with its engine, and stops if that fails."""

    def __init__(self, service: Service, backend: Backend, key: str | None) -> None:
        self.service, self.backend = service, backend
        self.app = make_app(service, backend.run)
        settings = uvicorn.Config(
            Guard(self.app, key),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=60,
            timeout_graceful_shutdown=10,
        )
        super().__init__(settings)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        engine = await self.backend.start(self.app)
        engine.add_done_callback(self._stop)
        gc.freeze()  # or a full collection stalls every stream to walk the libraries' objects
        policy = self.service.policy
        what = f"the {policy.kind} policy" if policy else "the adapter"
        for listener in sockets or []:
            print(f"Serving {self.service.name} with {what} at {url_of(listener)}", flush=True)
        await super().serve(sockets)
        if engine.done():
            engine.result()
            raise UserError("The engine stopped, for the reason above; start the server again.")

    def _stop(self, _: asyncio.Task[None]) -> None:
        self.should_exit = True


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
