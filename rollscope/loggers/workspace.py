"""A wandb workspace whose first screen says whether a run is learning."""

from typing import TYPE_CHECKING

from rollscope.core.errors import require
from rollscope.loggers.trackers import DIAGNOSIS_KEY, HEADLINES

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace


def wandb_workspace(entity: str, project: str, *, seeds: bool = False) -> "Workspace":
    """Make a saved view for a project. Call its `save()`, which prints the address.

    Args:
        seeds: Show only the runs that have several seeds, each group as its mean with a band from the least
            seed to the greatest. By default every run is a line.
    """
    workspaces = require("wandb_workspaces.workspaces", extra="workspace")
    panels = require("wandb_workspaces.reports.v2", extra="workspace")
    from rollscope.loggers.wandb_run import X_AXIS

    band = {"groupby_aggfunc": "mean", "groupby_rangefunc": "minmax"} if seeds else {}
    charts = [panels.LinePlot(title=label, x=X_AXIS, y=[key], **band) for key, label in HEADLINES.items()]
    overview = workspaces.Section(
        "Is it learning?",
        [*charts, panels.WeavePanelSummaryTable(table_name=DIAGNOSIS_KEY)],
        is_open=True,
        pinned=True,
        layout_settings=workspaces.SectionLayoutSettings(columns=3, rows=3),
    )
    runs = workspaces.RunsetSettings(
        filters=[workspaces.Metric("JobType") == "seed"] if seeds else [],
        groupby=[workspaces.Metric("Group")] if seeds else [],
    )
    return workspaces.Workspace(
        entity,
        project,
        "rollscope by group" if seeds else "rollscope",
        [overview],
        workspaces.WorkspaceSettings(x_axis=X_AXIS, group_by_prefix="first"),
        runs,
        auto_generate_panels=True,
    )
