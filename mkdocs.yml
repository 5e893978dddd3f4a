site_name: jnmf
site_description: Non-negative matrix factorization on JAX
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - objectives.md
  - constraints.md
  - custom.md
  - extending.md
  - weights.md
  - solvers.md
  - gradients.md
  - sweeps.md
  - scaling.md
  - scikit-learn.md
  - files.md
  - results.md
  - references.md
  - uncertainty.md
  - plots.md
  - command-line.md
  - mathematics.md
  - architecture.md
  - experiments.md
  - benchmarks.md
  - api.md
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_section_style: list
