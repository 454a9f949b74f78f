"""When alarms fire, and what happens then."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from rollscope.diagnosis.alarms import AlarmName


class HealthConfig(BaseModel):
    """Thresholds for `Level.HEALTH`."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    action: Literal["warn", "stop", "raise"] = "warn"
    """What follows an alarm, once it is logged. A remark, which may be no fault, only ever warns."""
    ignore: tuple[AlarmName, ...] = ()
    """Alarms that are off."""
    max_first_ratio_error: float = Field(0.01, gt=0)
    """Unless it is set, more is allowed for 16 bits, and for rounding that creeps up over the run."""
    max_kl: float = Field(0.25, gt=0)
    """Of any one minibatch. Unless it is set, a spike counts only once the return is no longer up."""
    min_entropy_share: float = Field(0.02, gt=0, lt=1)
    """Of the first entropy for discrete actions; of the first standard deviation for continuous ones."""
    min_explained_variance: float = 0.01
    max_grad_norm: float = Field(1e5, gt=0)
    min_grad_norm: float = Field(1e-9, gt=0)
    """Gradients vanish when a third of the parameter arrays are below this."""
    max_idle_share: float = Field(0.75, gt=0, le=1)
    """Of one layer's units, dormant or saturated. Unless it is set, it is 0.9 while the return is up."""
    patience: int = Field(20, ge=1)
    """Updates in a row before the critic, vanishing or dormant alarm fires, and before any alarm clears."""


class AlarmError(RuntimeError):
    """Raised for an alarm under `HealthConfig(action="raise")`."""
