site_name: unskew
site_description: Federated learning for sites whose data looks different
use_directory_urls: false  # so that the built pages can be read without a server

nav:
  - Home: index.md  # the README, by way of docs/hooks.py
  - Guide:
      - Tutorial: tutorial.md
      - Your data: data.md
      - Masks, volumes and groups: imaging.md
      - Using a model: using.md
      - Statistics for a paper: statistics.md
      - Deployment: deployment.md
      - Privacy: privacy.md
  - Research:
      - Experiments: experiments.md
      - Methods: methods.md
      - Adding a method: new-method.md
      - Results: results.md
  - Reference:
      - Settings: settings.md
      - Files: files.md
      - Python API: api.md
      - Speed and memory: performance.md
      - Architecture: architecture.md

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md]

# `mkdocs build --strict` fails on each of these warnings.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the theme would fetch its fonts from Google
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: {returns_multiple_items: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_labels: false
            show_root_heading: true
            show_source: false
