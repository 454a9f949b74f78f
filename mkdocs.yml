site_name: rollscope
site_description: Is it learning, which setting is best, and if it is broken, why?
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/site.py]
exclude_docs: |
  site.py
  __pycache__
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            docstring_options: {warnings: false}
nav:
  - index.md
  - Watch my loop:
      - A JAX loop: own-loop.md
      - A PyTorch loop: pytorch.md
      - A library's loop: integrations.md
      - rollscope's trainer: trainer.md
      - Its envs: envs.md
      - Seeds, devices and hosts: scaling.md
      - A metric of my own: own-callbacks.md
  - Read my runs:
      - Find out why a run is broken: diagnosis.md
      - Compare settings for a paper: results.md
  - Language-model RL:
      - Profile a dataset: datasets.md
      - Diagnose a GRPO run: grpo.md
      - Run NeMo Gym's servers: servers.md
  - Reference:
      - keys.md
      - alarms.md
      - loggers.md
      - guarantees.md
      - performance.md
      - api.md
      - changelog.md
  - Change rollscope:
      - architecture.md
      - contributing.md
