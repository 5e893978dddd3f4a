site_name: jnmf
site_description: Non-negative matrix factorization on JAX
theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.indexes, navigation.footer, content.code.copy, search.highlight]
  palette:
    primary: teal
    accent: deep orange
extra_css: [wide.css]
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/topics.md
      - tutorials/single-cell.md
      - tutorials/signatures.md
      - tutorials/spectra.md
      - tutorials/jax.md
  - How-to guides:
      - how-to/fitting.md
      - how-to/files.md
      - how-to/command-line.md
      - how-to/scikit-learn.md
      - how-to/results.md
      - how-to/plots.md
      - how-to/objectives.md
      - how-to/constraints.md
      - how-to/weights.md
      - how-to/sweeps.md
      - how-to/references.md
      - how-to/uncertainty.md
      - how-to/gradients.md
      - how-to/scaling.md
      - how-to/custom.md
      - how-to/extending.md
  - Explanation:
      - explanation/choosing.md
      - explanation/solvers.md
      - explanation/mathematics.md
      - explanation/architecture.md
      - explanation/benchmarks.md
      - explanation/experiments.md
  - Reference:
      - reference/index.md
      - reference/fitting.md
      - reference/objectives.md
      - reference/constraints.md
      - reference/solvers.md
      - reference/gradients.md
      - reference/sweeps.md
      - reference/models.md
      - reference/analysis.md
      - reference/weights.md
      - reference/files.md
      - reference/plots.md
      - reference/datasets.md
      - reference/errors.md
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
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
            members: false
            inherited_members: true
            members_order: source
            separate_signature: true
            line_length: 88
            show_attribute_values: false
            docstring_options:
              returns_multiple_items: false
              # Equinox writes the constructors of some classes. The tests compare arguments with signatures.
              warn_unknown_params: false
              warn_missing_types: false
