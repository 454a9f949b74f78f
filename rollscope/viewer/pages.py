"""The viewer's pages: the list, one rollout, a task's rollouts side by side, and where two of them part."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import takewhile
from typing import Any

import jinja2
import numpy as np
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse

from rollscope.core.errors import InputError
from rollscope.core.wording import counted, format_cell, format_interval
from rollscope.datasets.formats.conversation import as_json
from rollscope.datasets.profile.summary import breakdown_table
from rollscope.datasets.profile.tally import Indices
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


class Pages:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._search = lru_cache(_SEARCHES_KEPT)(Search)

    def home(self, request: Request) -> HTMLResponse:
        self._catalog.refresh()
        version = self._version()  # first, so that the page is never older than it says
        snapshot, listing = self._catalog.index.snapshot(), _listing(request)
        chosen, total = self._select(snapshot, listing), len(snapshot.task)
        covered = self._search(snapshot.index, listing.search).covered if listing.search else total
        shown, paging = _page_of(chosen, listing.page, ROWS_PER_PAGE)
        rollouts = _rollouts(snapshot, shown, listing)
        # A page of one task's rollouts has nothing to tell its preamble by, so two others join them.
        ends = _rollouts(snapshot, [0, total - 1] if total else [], listing)
        return self._render(
            "home.html",
            **self._overview(snapshot),
            **paging,
            listing=listing,
            rollouts=rollouts,
            prompts=[] if listing.search else list({rollout.prompt for rollout in rollouts + ends}),
            searched=covered / total if covered < total else None,
            version=version,
        )

    def version(self, _: Request) -> PlainTextResponse:
        """The home page asks for this now and then, and for itself again when it has changed."""
        self._catalog.refresh()
        return PlainTextResponse(self._version())

    def rollout(self, request: Request) -> HTMLResponse:
        snapshot, listing = self._snapshot(), _listing(request)
        rollout = self._rollout(snapshot, request.path_params["number"], listing)
        chosen, index = self._select(snapshot, listing), rollout.index
        at = int(np.argmax(chosen == index)) if index in chosen else None
        of_task = np.flatnonzero(snapshot.task == snapshot.task[index])
        among = int(np.searchsorted(of_task, index))
        return self._render(
            "rollout.html",
            rollout=rollout,
            siblings=_rollouts(snapshot, of_task[max(among - _NEIGHBOURS, 0) : among + _NEIGHBOURS], listing),
            sibling_count=len(of_task),
            listing=listing,
            position=None if at is None else at + 1,
            total=len(chosen),
            list_page=(at or 0) // ROWS_PER_PAGE + 1,
            before=int(chosen[at - 1]) + 1 if at else None,
            after=int(chosen[at + 1]) + 1 if at is not None and at + 1 < len(chosen) else None,
        )

    def task(self, request: Request) -> HTMLResponse:
        snapshot, listing = self._snapshot(), _listing(request)
        task, listing = (
            listing.task,
            listing.model_copy(update={"task": request.query_params.get("list_task")}),
        )
        if task not in snapshot.labels:
            raise self._missing(f"There is no task {task}.")
        chosen = Listing(task=task, sort="reward", descending=True).select(snapshot)
        if not len(chosen):
            raise self._missing("Every rollout has a task.")
        # Best, worst, second best, second worst: the contrast is then on the first screen.
        scored = int(np.isfinite(snapshot.reward[chosen]).sum())
        chosen[:scored] = np.stack([chosen[:scored], chosen[:scored][::-1]], axis=1).ravel()[:scored]
        shown, paging = _page_of(chosen, listing.page, COLUMNS_PER_PAGE)
        rollouts = _rollouts(snapshot, shown, listing)
        labels = [snapshot.labels[number] for number in np.argsort(snapshot.task_rank)[:-1]]
        at = labels.index(task) if task in labels else len(labels)
        return self._render(
            "task.html",
            **paging,
            task=task,
            listing=listing,
            rollouts=rollouts,
            shared=_shared_start(rollouts) if len(rollouts) > 1 else 0,
            before=labels[at - 1] if at else None,
            after=labels[at + 1] if at + 1 < len(labels) else None,
        )

    def pair(self, request: Request) -> HTMLResponse:
        snapshot, listing = self._snapshot(), _listing(request)
        numbers = request.query_params.getlist("rollout")
        if len(numbers) != 2 or not all(number.isdecimal() and len(number) < 20 for number in numbers):
            raise HTTPException(400, "Choose exactly two rollouts to compare.")
        rollouts = [self._rollout(snapshot, int(number), listing) for number in numbers]
        shared = _shared_start(rollouts)
        pairs = side_by_side(*(rollout.conversation.entries[shared:] for rollout in rollouts))
        return self._render("pair.html", listing=listing, rollouts=rollouts, shared=shared, pairs=pairs)

    def error(self, _: Request, error: Exception) -> HTMLResponse:
        status = 409 if isinstance(error, InputError) else getattr(error, "status_code", 500)
        return self._render("error.html", status, message=getattr(error, "detail", str(error)))

    def _snapshot(self) -> Snapshot:
        self._catalog.refresh()
        return self._catalog.index.snapshot()

    def _version(self) -> str:
        catalog, index = self._catalog, self._catalog.index
        state = (
            catalog.reloads,
            len(index),
            index.grouping.bad_lines.count,
            catalog.progress(),
            catalog.problem,
        )
        return str(hash((*state, *catalog.notices())))

    def _select(self, snapshot: Snapshot, listing: Listing) -> Indices:
        if not listing.search:
            return listing.select(snapshot)
        return listing.select(
            snapshot, self._search(snapshot.index, listing.search).advance(len(snapshot.task))
        )

    def _rollout(self, snapshot: Snapshot, number: int, listing: Listing) -> Rollout:
        if not 1 <= number <= len(snapshot.task):
            raise self._missing(f"There is no rollout {number}.")
        return _rollouts(snapshot, [number - 1], listing)[0]

    def _missing(self, message: str) -> HTTPException:
        return HTTPException(
            404, message + ("" if self._catalog.indexed.is_set() else " Reading is not done.")
        )

    def _overview(self, snapshot: Snapshot) -> dict[str, Any]:
        summary, rewards = snapshot.summary, snapshot.reward[np.isfinite(snapshot.reward)]
        return {
            "progress": self._catalog.progress(),
            "problem": self._catalog.problem,
            "summary": summary | {"rollout_reward": float(rewards.mean()) if len(rewards) else None},
            "histogram": snapshot.histogram,
            "breakdown": breakdown_table(summary, _MOST_GROUPS) if len(summary["breakdown"]) > 1 else None,
            "metrics": snapshot.index.metrics(),
        }

    def _render(self, template: str, status: int = 200, **context: object) -> HTMLResponse:
        catalog = self._catalog
        page = _templates.get_template(template).render(
            files=catalog.names, notices=catalog.notices(), **context
        )
        return HTMLResponse(page.encode(errors="replace"), status)  # a model may stop at half an emoji


def _rollouts(snapshot: Snapshot, indices: Iterable[int], listing: Listing) -> list[Rollout]:
    pattern = pattern_of(listing.search) if listing.search else None
    return [Rollout(snapshot, int(index), pattern) for index in indices]


def _shared_start(rollouts: list[Rollout]) -> int:
    """How many entries, from the first, are the same in all of them."""
    in_step = zip(*(rollout.conversation.entries for rollout in rollouts), strict=False)
    return sum(1 for _ in takewhile(lambda entries: entries.count(entries[0]) == len(entries), in_step))


def _listing(request: Request) -> Listing:
    try:
        return Listing.model_validate({name: value for name, value in request.query_params.items() if value})
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(400, f"{problem['loc'][0]}: {problem['msg']}.") from None


def _page_of(chosen: Indices, page: int, size: int) -> tuple[Indices, dict[str, int]]:
    pages = max(math.ceil(len(chosen) / size), 1)
    page = min(page, pages)
    return chosen[(page - 1) * size : page * size], {"page": page, "pages": pages, "total": len(chosen)}
