"""The viewer's three pages: the list, one rollout, and a task's rollouts side by side."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import jinja2
import numpy as np
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse

from rollscope.core.errors import InputError
from rollscope.datasets.conversation import Conversation, as_json, conversation_of
from rollscope.datasets.summary import breakdown_table, finite
from rollscope.datasets.tally import Indices
from rollscope.datasets.verdicts import VERDICTS
from rollscope.datasets.wording import counted, format_cell, format_interval
from rollscope.viewer.catalog import Catalog, Snapshot
from rollscope.viewer.listing import Listing

ROWS_PER_PAGE = 50
COLUMNS_PER_PAGE = 8

_NEIGHBOURS = 32  # shown on each side of a rollout, of its own task
_MOST_GROUPS = 30
_EXCERPT_LETTERS = 200

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("rollscope.viewer"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"cell": format_cell, "interval": format_interval, "json": as_json, "counted": counted}


@dataclass
class Rollout:
    """A rollout as the templates see it. Addresses count from 1."""

    catalog: Catalog
    snapshot: Snapshot
    index: int

    def __post_init__(self) -> None:
        task = self.snapshot.task[self.index]
        self.number = self.index + 1
        self.source = self.catalog.source(self.index)
        self.reward = finite(self.snapshot.reward[self.index])
        self.cut_off = bool(self.snapshot.cut_off[self.index])
        self.task = self.snapshot.labels[task]
        self.task_mean = finite(self.snapshot.task_mean[task])
        self.verdict = VERDICTS[self.snapshot.task_verdict[task]]

    @property
    def outcome(self) -> str:
        threshold = self.snapshot.summary["pass_threshold"]
        if self.reward is None:
            return "unscored"
        return "scored" if threshold is None else "pass" if self.reward >= threshold else "fail"

    @cached_property
    def conversation(self) -> Conversation:
        return conversation_of(self.catalog.rows.row(self.index))

    @property
    def excerpt(self) -> str:
        questions = (entry for entry in self.conversation.entries if entry.name == "user")
        texts = (value for entry in questions for kind, value in entry.parts if kind == "text")
        return next(texts, "")[:_EXCERPT_LETTERS]


class Pages:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def home(self, request: Request) -> HTMLResponse:
        snapshot, listing = self._catalog.snapshot(), _listing(request)
        chosen = listing.select(snapshot)
        shown, paging = _page_of(chosen, listing.page, ROWS_PER_PAGE)
        rollouts = self._rollouts(snapshot, shown)
        return self._render(
            "home.html", **self._overview(snapshot), **paging, listing=listing, rollouts=rollouts
        )

    def overview(self, _: Request) -> HTMLResponse:
        """The top of the home page, which asks for it again while the files are being read."""
        return self._render("overview.html", **self._overview(self._catalog.snapshot()))

    def rollout(self, request: Request) -> HTMLResponse:
        snapshot, listing = self._catalog.snapshot(), _listing(request)
        index = request.path_params["number"] - 1
        if not 0 <= index < len(snapshot.task):
            raise self._missing(f"There is no rollout {index + 1}.")
        chosen = listing.select(snapshot)
        if index not in chosen:
            listing = Listing(sort=listing.sort, descending=listing.descending)
            chosen = listing.select(snapshot)
        at = int(np.argmax(chosen == index))
        of_task = np.flatnonzero(snapshot.task == snapshot.task[index])
        among = int(np.searchsorted(of_task, index))
        return self._render(
            "rollout.html",
            rollout=Rollout(self._catalog, snapshot, index),
            siblings=self._rollouts(snapshot, of_task[max(among - _NEIGHBOURS, 0) : among + _NEIGHBOURS]),
            sibling_count=len(of_task),
            listing=listing,
            position=at + 1,
            total=len(chosen),
            list_page=at // ROWS_PER_PAGE + 1,
            before=int(chosen[at - 1]) + 1 if at else None,
            after=int(chosen[at + 1]) + 1 if at + 1 < len(chosen) else None,
        )

    def task(self, request: Request) -> HTMLResponse:
        snapshot, listing = self._catalog.snapshot(), _listing(request)
        if listing.task not in snapshot.labels:
            raise self._missing(f"There is no task {listing.task}.")
        chosen = Listing(task=listing.task, sort="reward", descending=True).select(snapshot)
        # Best, worst, second best, second worst: the contrast is then on the first screen.
        scored = int(np.isfinite(snapshot.reward[chosen]).sum())
        chosen[:scored] = np.stack([chosen[:scored], chosen[:scored][::-1]], axis=1).ravel()[:scored]
        shown, paging = _page_of(chosen, listing.page, COLUMNS_PER_PAGE)
        rollouts = self._rollouts(snapshot, shown)
        in_step = zip(*(rollout.conversation.entries for rollout in rollouts), strict=False)
        same = takewhile(lambda entries: entries.count(entries[0]) == len(entries), in_step)
        shared = [entries[0] for entries in same] if len(rollouts) > 1 else []
        labels = [snapshot.labels[task] for task in np.argsort(snapshot.task_rank)[:-1]]
        at = labels.index(listing.task) if listing.task in labels else len(labels)
        return self._render(
            "task.html",
            **paging,
            listing=listing,
            rollouts=rollouts,
            shared=shared,
            before=labels[at - 1] if at else None,
            after=labels[at + 1] if at + 1 < len(labels) else None,
        )

    def error(self, _: Request, error: Exception) -> HTMLResponse:
        status = 409 if isinstance(error, InputError) else getattr(error, "status_code", 500)
        return self._render("error.html", status, message=getattr(error, "detail", str(error)))

    def _missing(self, message: str) -> HTTPException:
        return HTTPException(
            404, message + ("" if self._catalog.indexed.is_set() else " Reading is not done.")
        )

    def _overview(self, snapshot: Snapshot) -> dict[str, Any]:
        summary = snapshot.summary
        return {
            "progress": self._catalog.progress(),
            "indexed": self._catalog.indexed.is_set(),
            "problem": self._catalog.problem,
            "summary": summary,
            "histogram": snapshot.histogram,
            "breakdown": breakdown_table(summary, _MOST_GROUPS) if len(summary["breakdown"]) > 1 else None,
            "metrics": self._catalog.metrics(),
        }

    def _rollouts(self, snapshot: Snapshot, indices: Indices) -> list[Rollout]:
        return [Rollout(self._catalog, snapshot, index) for index in indices.tolist()]

    def _render(self, template: str, status: int = 200, **context: object) -> HTMLResponse:
        page = _templates.get_template(template).render(files=self._catalog.names, **context)
        return HTMLResponse(page.encode(errors="replace"), status)  # a model may stop at half an emoji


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
