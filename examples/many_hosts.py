"""One run over several hosts. Start on each: python many_hosts.py COORDINATOR:PORT NUMBER_OF_HOSTS INDEX"""

import os
import sys

import jax

from rollscope import ALL, MetricsCallback, PPOConfig, Trainer
from rollscope.envs import make
from rollscope.loggers import JsonlLogger

address, hosts, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
jax.distributed.initialize(
    address, hosts, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)

config = PPOConfig(total_steps=int(os.environ.get("TOTAL_STEPS", 300_000)))
trainer = Trainer(make("cartpole"), config, loggers=[JsonlLogger("runs/many_hosts.jsonl")])  # host 0 writes
trainer.add_callback(MetricsCallback(level=ALL))
print(f"Host {index}: mean return {trainer.fit().scalars['episode/return/mean']:.1f}")
