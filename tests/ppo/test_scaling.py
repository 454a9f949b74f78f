"""Seeds, devices and processes. Devices are fixed when JAX starts, so those runs are subprocesses."""

import json
import socket
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from rollscope import ALL, Callback, MetricsCallback, Minibatch, Monitor, Reporter, Rollout, Trainer
from rollscope.callbacks import CheckpointCallback, EvalCallback
from rollscope.envs import make
from rollscope.loggers import JsonlLogger, MemoryLogger, TensorBoardLogger, WandbLogger, read_jsonl
from tests.callbacks.test_samples import steps
from tests.helpers import ROOT, curves, output_of, python, tiny_config, train
from tests.readback import read_tensorboard, read_wandb_runs


def everything():
    return MetricsCallback(ALL, percentiles=(0, 25, 50, 100))


@pytest.mark.slow
def test_four_vmapped_seeds_log_what_four_runs_log(tmp_path):
    memory = MemoryLogger()
    loggers = [memory, TensorBoardLogger(tmp_path / "tb"), WandbLogger(dir=tmp_path)]
    callbacks = [everything(), EvalCallback(1000, num_episodes=2)]
    Trainer(make("cartpole"), tiny_config(seed=5, seeds=4), loggers=loggers, callbacks=callbacks).fit()
    for run in range(4):
        alone = curves(
            train(everything(), EvalCallback(1000, num_episodes=2), config=tiny_config(seed=5 + run))[1]
        )
        together = curves(record for record in memory.records if record.run == run)
        assert together == pytest.approx(alone, rel=2e-3, abs=2e-6)

    key = "losses/critic/mean"
    finals = sorted(read_tensorboard(tmp_path / f"tb/seed_{run}").values(key)[-1] for run in range(4))
    assert len(set(finals)) == 4
    assert read_tensorboard(tmp_path / "tb/summary").values(key)[-1] == pytest.approx(np.mean(finals[1:3]))
    runs = read_wandb_runs(tmp_path).values()
    assert (len(runs), len({run.group for run in runs})) == (5, 1)


def statistics_of_fixed_data(how):
    rng = np.random.default_rng(0)
    reward, obs, ended = rng.normal(size=(20, 8)), rng.normal(size=(20, 8, 3)), rng.random((20, 8)) < 0.2
    reward[:, :2] += 50  # devices differ, so that a mean of means or of percentiles would show
    reward[3, 6] = np.nan
    signals = {
        "rollout": Rollout(reward, ended, obs=obs, valid=rng.random((20, 8)) < np.linspace(0.3, 1, 8)),
        "minibatch": Minibatch(log_ratio=rng.normal(size=16) / 10, clip_range=0.1, grads={"w": obs[0]}),
        "params": {"w": obs[1]},
    }
    specs = {
        "rollout": P(None, "envs"),
        "minibatch": Minibatch(log_ratio=P("envs"), clip_range=P(), grads=P()),
        "params": P(),
    }
    mesh = Mesh(jax.devices(), ("envs",))
    monitor = Monitor(
        [MetricsCallback(ALL, percentiles=(25, 50))], axis_name="envs" if how == "shard_map" else None
    )

    def report(signals):
        def update(state, _):
            return monitor.observe(state, **signals), None

        packet = monitor.drain(jax.lax.scan(update, monitor.init(**signals), length=2)[0])[1]
        if jax.process_count() == 1:
            reporter.stream(packet)
        return packet

    if how == "shard_map":
        report = jax.shard_map(report, mesh=mesh, in_specs=(specs,), out_specs=P())
    placed = jax.jit(
        lambda: signals, out_shardings=jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    )()
    memory = MemoryLogger()
    with Reporter(monitor, [memory]) as reporter:
        (record,) = monitor.decode(jax.jit(report, out_shardings=NamedSharding(mesh, P()))(placed))
    assert len(memory.records) == (jax.process_count() == 1)
    return {**record.scalars, "step": record.step, record.alarms[0].message: 1}


def audit_of_split_envs(how):
    mesh = Mesh(jax.devices(), ("envs",))
    monitor = Monitor([MetricsCallback("health")], axis_name="envs" if how == "shard_map" else None)

    def report(rollout):
        return monitor.drain(monitor.observe(monitor.init(rollout=rollout), rollout=rollout))[1]

    if how == "shard_map":
        report = jax.shard_map(report, mesh=mesh, in_specs=P(None, "envs"), out_specs=P())
    rollout = jax.device_put(Rollout(**steps(0, "ends ignored")), NamedSharding(mesh, P(None, "envs")))
    return [alarm.name for alarm in monitor.decode(jax.jit(report)(rollout))[0].alarms]


class StopOnLastHost(Callback):
    def on_report(self, record, reporter):
        if jax.process_index() == 1 and record.step == 3 * 128:
            reporter.stop("asked")


def main(folder, port=None, index=0):
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
    found = {how: statistics_of_fixed_data(how) for how in ("jit", "shard_map")}
    if not port:
        assert audit_of_split_envs("jit") == audit_of_split_envs("shard_map") == ["advantage_mismatch"]

    def trainer(*callbacks):
        return Trainer(
            make("cartpole"),
            tiny_config(updates=8),
            loggers=[JsonlLogger(f"{folder}/host{index}.jsonl")],
            callbacks=[everything(), CheckpointCallback(f"{folder}/checkpoints"), *callbacks],
            mesh=Mesh(jax.devices(), ("envs",)),
        )

    found["stopped_at"] = trainer(StopOnLastHost()).fit().step
    found["resumed_to"] = trainer().fit(resume=f"{folder}/checkpoints").step
    Path(folder, f"host{index}.json").write_text(json.dumps(found))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Not logged")
@pytest.mark.parametrize("hosts", [1, 2])
def test_four_devices_give_what_one_gives(tmp_path, hosts):
    port = free_port()
    arguments = [()] if hosts == 1 else [(port, 0), (port, 1)]
    for process in [
        python(__file__, tmp_path, *each, JAX_NUM_CPU_DEVICES=str(4 // hosts)) for each in arguments
    ]:
        output_of(process)

    expected, found = (
        statistics_of_fixed_data("jit"),
        [json.loads(file.read_text()) for file in tmp_path.glob("*.json")],
    )
    assert len(found) == hosts
    for host in found:
        assert host["jit"] == pytest.approx(expected, rel=1e-5)
        assert host["shard_map"] == pytest.approx(expected, rel=1e-5)
        assert (host["stopped_at"], host["resumed_to"]) == (found[0]["stopped_at"], 8 * 128)
    assert (found[0]["stopped_at"] < 8 * 128) == (hosts == 2)
    assert [file.name for file in tmp_path.glob("*.jsonl")] == ["host0.jsonl"]
    alone = curves(train(everything(), config=tiny_config(updates=8))[1])
    assert curves(read_jsonl(tmp_path / "host0.jsonl")) == pytest.approx(alone, rel=5e-3, abs=1e-5)


@pytest.mark.slow
def test_the_example_runs_on_two_hosts(tmp_path):
    script, address = ROOT / "examples/many_hosts.py", f"127.0.0.1:{free_port()}"
    processes = [python(script, address, 2, index, cwd=tmp_path, TOTAL_STEPS="6000") for index in range(2)]
    returns = {output_of(process).split("mean return")[1].split()[0] for process in processes}
    assert returns == {
        f"{list(read_jsonl(tmp_path / 'runs/many_hosts.jsonl'))[-1].scalars['episode/return/mean']:.1f}"
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
