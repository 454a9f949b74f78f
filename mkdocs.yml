site_name: rollscope
site_description: Is it learning, which setting is best, and if it is broken, why?
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
hooks: [docs/site.py]
exclude_docs: |
  doctests.py
  site.py
  __pycache__
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true, pygments_style: default}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            heading_level: 3
            docstring_options: {warnings: false}
nav:
  - index.md
  - Watch my loop:
      - own-loop.md
      - Watch a PyTorch loop: pytorch.md
      - Watch a library's loop: integrations.md
      - trainer.md
      - own-callbacks.md
  - Read my runs:
      - Find out why a run is broken: diagnosis.md
      - results.md
  - Language-model RL:
      - datasets.md
      - grpo.md
      - servers.md
  - Reference:
      - keys.md
      - Alarms and stages: alarms.md
      - commands.md
      - api.md
      - loggers.md
      - envs.md
      - formats.md
      - rollout-files.md
      - server-config.md
      - limits.md
      - performance.md
      - changelog.md
  - Change rollscope:
      - contributing.md
      - architecture.md
