"""Render the list, one rollout, a task's rollouts side by side, and where two of them part."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import jinja2
import numpy as np
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse

from rollscope.core.errors import InputError
from rollscope.core.wording import counted, format_cell, format_interval
from rollscope.datasets.formats.batch import Indices
from rollscope.datasets.formats.payloads import as_json
from rollscope.datasets.profile.summary import breakdown_table
from rollscope.viewer.catalog import Catalog
from rollscope.viewer.index import Snapshot
from rollscope.viewer.listing import Listing
from rollscope.viewer.marks import side_by_side
from rollscope.viewer.rollout import Rollout
from rollscope.viewer.search import Search, pattern_of

ROWS_PER_PAGE = 50
COLUMNS_PER_PAGE = 8

_NEIGHBOURS = 32  # shown on each side of a rollout, of its own task
_MOST_GROUPS = 30
_SEARCHES_KEPT = 8

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("rollscope.viewer"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"cell": format_cell, "interval": format_interval, "json": as_json, "counted": counted}


class _View(NamedTuple):
    """Holds what a request sees. `version` is taken first, so that a page is never older than it says."""

    version: str
    is_read: bool
    snapshot: Snapshot


class Pages:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._search = lru_cache(_SEARCHES_KEPT)(Search)

    def home(self, request: Request) -> HTMLResponse:
        view, listing = self._view(request), _listing(request.query_params)
        snapshot, summary, total = view.snapshot, view.snapshot.summary, len(view.snapshot.task)
        chosen, searched = self._select(snapshot, listing)
        shown, paging = _page_of(chosen, listing.page, ROWS_PER_PAGE)
        rollouts = _rollouts(snapshot, shown, listing)
        # A page of one task's rollouts has nothing to tell its preamble by, so two others join them.
        ends = _rollouts(snapshot, [0, total - 1] if total else [], listing)
        return self._render(
            "home.html",
            view,
            progress=self._catalog.progress(),
            problem=self._catalog.problem,
            summary=summary,
            histogram=snapshot.histogram,
            breakdown=breakdown_table(summary, _MOST_GROUPS) if len(summary["breakdown"]) > 1 else None,
            metrics=snapshot.index.metrics(),
            **paging,
            listing=listing,
            rollouts=rollouts,
            prompts=[] if listing.search else list({rollout.prompt for rollout in rollouts + ends}),
            searched=searched,
        )

    def version(self, _: Request) -> PlainTextResponse:
        """Tell an open page whether to ask for itself again."""
        self._catalog.refresh()
        return PlainTextResponse(self._catalog.version())

    def rollout(self, request: Request) -> HTMLResponse:
        view, listing = self._view(request), _listing(request.query_params)
        snapshot, rollout = view.snapshot, _rollout(view, request.path_params["address"], listing)
        (chosen, searched), index = self._select(snapshot, listing), rollout.index
        at = int(np.argmax(chosen == index)) if index in chosen else None
        if at is not None:
            listing = listing.model_copy(update={"page": at // ROWS_PER_PAGE + 1})
        of_task = np.flatnonzero(snapshot.task == snapshot.task[index])
        among = int(np.searchsorted(of_task, index))
        return self._render(
            "rollout.html",
            view,
            rollout=rollout,
            siblings=_rollouts(snapshot, of_task[max(among - _NEIGHBOURS, 0) : among + _NEIGHBOURS], listing),
            sibling_count=len(of_task),
            listing=listing,
            searched=searched,
            position=None if at is None else at + 1,
            total=len(chosen),
            before=snapshot.address(chosen[at - 1]) if at else None,
            after=snapshot.address(chosen[at + 1]) if at is not None and at + 1 < len(chosen) else None,
        )

    def task(self, request: Request) -> HTMLResponse:
        view, query = self._view(request), request.query_params
        snapshot, task, page = view.snapshot, query.get("task"), _listing(query).page
        listing = _listing({**query, "task": query.get("list_task", ""), "page": query.get("list_page", "")})
        if task not in snapshot.labels:
            raise _missing(view, f"There is no task {task}.")
        chosen = Listing(task=task, sort="reward", descending=True).select(snapshot)
        if not len(chosen):
            raise _missing(view, "Every rollout has a task.")
        # Best, worst, second best, second worst: the contrast is then on the first screen.
        scored = int(np.isfinite(snapshot.reward[chosen]).sum())
        chosen[:scored] = np.stack([chosen[:scored], chosen[:scored][::-1]], axis=1).ravel()[:scored]
        shown, paging = _page_of(chosen, page, COLUMNS_PER_PAGE)
        rollouts = _rollouts(snapshot, shown, listing)
        labels = [snapshot.labels[number] for number in np.argsort(snapshot.task_rank)[:-1]]
        at = labels.index(task) if task in labels else len(labels)
        return self._render(
            "task.html",
            view,
            **paging,
            task=task,
            listing=listing,
            rollouts=rollouts,
            shared=_shared_start(rollouts) if len(rollouts) > 1 else 0,
            before=labels[at - 1] if at else None,
            after=labels[at + 1] if at + 1 < len(labels) else None,
        )

    def pair(self, request: Request) -> HTMLResponse:
        view, listing = self._view(request), _listing(request.query_params)
        if len(addresses := request.query_params.getlist("rollout")) != 2:
            raise HTTPException(400, "Choose exactly two rollouts to compare.")
        rollouts = [_rollout(view, address, listing) for address in addresses]
        shared = _shared_start(rollouts)
        pairs = list(side_by_side(*(rollout.conversation.entries[shared:] for rollout in rollouts)))
        return self._render("pair.html", view, listing=listing, rollouts=rollouts, shared=shared, pairs=pairs)

    def error(self, request: Request, error: Exception) -> HTMLResponse:
        status = 409 if isinstance(error, InputError) else getattr(error, "status_code", 500)
        view = getattr(request.state, "view", None) or self._view(request)
        return self._render("error.html", view, status, message=getattr(error, "detail", str(error)))

    def _view(self, request: Request) -> _View:
        catalog = self._catalog
        catalog.refresh()
        request.state.view = _View(catalog.version(), catalog.indexed.is_set(), catalog.index.snapshot())
        return request.state.view

    def _select(self, snapshot: Snapshot, listing: Listing) -> tuple[Indices, float | None]:
        """List the chosen rollouts, and the share that a search has covered unless that is all."""
        if not listing.search:
            return listing.select(snapshot), None
        search, total = self._search(snapshot.index, listing.search), len(snapshot.task)
        covered, found = search.advance(total)
        return listing.select(snapshot, found), covered / total if covered < total else None

    def _render(self, template: str, view: _View, status: int = 200, **context: object) -> HTMLResponse:
        catalog = self._catalog
        page = _templates.get_template(template).render(
            {"searched": None} | context, files=catalog.names, notices=catalog.notices(), view=view
        )
        return HTMLResponse(page.encode(errors="replace"), status)  # a model may stop at half an emoji


def _rollout(view: _View, address: str, listing: Listing) -> Rollout:
    snapshot, (number, _, fingerprint) = view.snapshot, address.partition("-")
    if (index := snapshot.find(address)) is not None:
        return _rollouts(snapshot, [index], listing)[0]
    is_gone = f"The rollout that was #{number} is gone: the files no longer have its line."
    raise _missing(view, is_gone if fingerprint else f"There is no rollout {number}.")


def _missing(view: _View, message: str) -> HTTPException:
    waiting = "The files are still being read, and this has not come up so far. The page opens once it does."
    return HTTPException(404, message if view.is_read else waiting)


def _rollouts(snapshot: Snapshot, indices: Iterable[int], listing: Listing) -> list[Rollout]:
    pattern = pattern_of(listing.search) if listing.search else None
    return [Rollout(snapshot, int(index), pattern) for index in indices]


def _shared_start(rollouts: list[Rollout]) -> int:
    """Count the entries, from the first, that are the same in all of them."""
    in_step = zip(*(rollout.conversation.entries for rollout in rollouts), strict=False)
    return sum(1 for _ in takewhile(lambda entries: entries.count(entries[0]) == len(entries), in_step))


def _listing(query: Mapping[str, str]) -> Listing:
    try:
        return Listing.model_validate({name: value for name, value in query.items() if value})
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(400, f"{problem['loc'][0]}: {problem['msg']}.") from None


def _page_of(chosen: Indices, page: int, size: int) -> tuple[Indices, dict[str, int]]:
    pages = max(math.ceil(len(chosen) / size), 1)
    page = min(page, pages)
    return chosen[(page - 1) * size : page * size], {"page": page, "pages": pages, "total": len(chosen)}
