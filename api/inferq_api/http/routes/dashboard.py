"""The dashboard's files. Its page is at `/`, and refers to everything by relative paths."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parents[2] / "dashboard"
_FILES = StaticFiles(directory=_FOLDER)
_PAGE = "index.html"
PATHS = {"/", *(f"/dashboard/{file.name}" for file in _FOLDER.iterdir())}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob: data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    # Browsers revalidate, and so never mix the modules of two versions.
    "Cache-Control": "no-cache",
}


@router.api_route("/", methods=["GET", "HEAD"])
@router.api_route("/dashboard/{name}", methods=["GET", "HEAD"])
async def dashboard_file(http: Request) -> Response:
    response = await _FILES.get_response(http.path_params.get("name", _PAGE), http.scope)
    response.headers.update(_HEADERS)
    return response
