site_name: unskew
site_description: Federated learning for sites whose data looks different
use_directory_urls: false  # so that the built pages can be read without a server

nav:
  - Home: index.md
  - Installation: install.md
  - Tutorial: own-data.md
  - How-to:
      - Decide whether a site should join: assessing.md
      - Know what a site can rely on: answers.md
      - Compare methods: comparing.md
      - Read the report: report.md
      - Run a study by files: files.md
      - Train across real sites: deployment.md
      - Add a method: new-method.md
      - Rerun the tables: reproducing.md
  - Explanation:
      - The methods: method.md
      - The closed form: closed-form.md
      - Who learns what: privacy.md
      - Architecture: architecture.md
      - Measured accuracy: results.md
      - The paper's claims: paper.md
      - Speed and memory: performance.md
  - Reference:
      - Settings: settings.md
      - Data: data.md
      - Tables, manifests and tasks: tables.md
      - Images and arrays: images.md
      - The run folder: run-folder.md
      - Built-in benchmarks: benchmarks.md
      - Python API: api.md
      - Glossary: glossary.md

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
