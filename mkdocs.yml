site_name: portable_ckpt
theme:
  name: material
  font: false
nav:
  - index.md
  - recipes.md
  - fixes.md
  - behaviour.md
  - errors.md
  - migration.md
  - devices.md
  - storage.md
  - runs.md
  - resuming.md
  - loading-code.md
  - formats.md
  - file-format.md
  - security.md
  - performance.md
  - cli.md
  - api.md
  - architecture.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_options:
              warn_missing_types: false
