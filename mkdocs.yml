site_name: pgp
site_description: Gaussian processes for PyMC
theme:
  name: material
  font: false
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false }
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            heading_level: 3
nav:
  - index.md
  - mathematics.md
  - inputs.md
  - kernels.md
  - solvers.md
  - hierarchical.md
  - checking.md
  - from-pymc.md
  - saving.md
  - troubleshooting.md
  - benchmarks.md
  - architecture.md
  - api.md
