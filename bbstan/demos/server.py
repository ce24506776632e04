"""A web server for the lessons, bound to localhost."""

import os
import socket
import webbrowser
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any, cast

import marimo
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

from bbstan.demos.lessons import LESSONS
from bbstan.errors import ArgumentError
from bbstan.report.pages import render_html_page

_HOST = "127.0.0.1"
_INTRODUCTION = """# bbstan's lessons

Is this cheap approximation to my posterior a free lunch? Take the lessons in order. Each opens in a new tab,
and the first four end with exercises.
"""

AsgiApp = Callable[..., Awaitable[None]]


def _render_index(request: Request) -> Response:
    """Return the list of lessons, or redirect a marimo-style URL such as `/?file=constraints.py`."""
    for lesson in LESSONS:
        if request.query_params.get("file") == lesson.path.name:
            return RedirectResponse(f"/{lesson.name}/")
    sections = [
        f"## [{number}. {lesson.title}](/{lesson.name}/)\n\n{lesson.description}\n"
        for number, lesson in enumerate(LESSONS, start=1)
    ]
    page = render_html_page("\n".join([_INTRODUCTION, *sections]), {})
    # Links open a new tab, so that a second click cannot reset a running session.
    return HTMLResponse(page.replace("<a ", '<a target="_blank" '))


def _require_same_origin(app: AsgiApp) -> AsgiApp:
    """Reject requests whose Host is not local or whose Origin differs: any site can make a browser send them."""

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        is_local = host.partition(":")[0] in (_HOST, "localhost")
        if is_local and headers.get("origin", f"http://{host}") == f"http://{host}":
            await app(scope, receive, send)
        else:
            await PlainTextResponse("Cross-origin requests are not allowed.", 403)(scope, receive, send)

    return handle_request


def _open_listener(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_HOST, port or 0))
    except OSError as error:
        raise ArgumentError(
            f"Cannot serve on port {port}: {os.strerror(error.errno or 0)}. Choose another, or omit --port."
        ) from None


def _build_application() -> AsgiApp:
    # Each session runs in a thread, and concurrent first imports can see partially initialised modules.
    for module in (
        "plotnine",
        "marimo._output.mpl",
        "bbstan.inference.comparison",
        "scipy.stats",
        "bbstan.demos.verdict_form",
        "bbstan.studies.constrained",
    ):
        import_module(module)
    builder = marimo.create_asgi_app(quiet=True, include_code=True)
    for lesson in LESSONS:
        builder = builder.with_app(path=f"/{lesson.name}", root=str(lesson.path))
    notebooks: Any = builder.build()

    @asynccontextmanager
    async def manage_lifespan(_app: Starlette) -> AsyncIterator[None]:
        yield
        # marimo does not shut down the sessions of a mounted app, and their threads would block exit.
        for route in notebooks.routes:
            if isinstance(route, Mount):
                await cast(Starlette, route.app).state.session_manager.shutdown()

    routes = [Route("/", _render_index), Mount("/", _require_same_origin(notebooks))]
    return Starlette(routes=routes, lifespan=manage_lifespan)


def run_server(port: int | None, browser: bool) -> None:
    with _open_listener(port) as listener:
        config = uvicorn.Config(_build_application(), log_level="error", timeout_graceful_shutdown=1)
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        print(f"The lessons are at {url}. Ctrl-C stops them.", flush=True)
        if browser:
            webbrowser.open(url)
        uvicorn.Server(config).run([listener])
