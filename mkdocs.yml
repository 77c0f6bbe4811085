site_name: tfaddle
theme:
  name: readthedocs
  # highlight.js would be loaded from a CDN.
  highlightjs: false
  navigation_depth: 2
extra_css: [style.css]
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Static analysis only, so that the build does not import TensorFlow.
            allow_inspection: false
            preload_modules: [tfcommon]
            # The reference pages list each public member explicitly.
            members: false
            show_if_no_docstring: true
            merge_init_into_class: true
            heading_level: 3
            show_root_heading: true
            show_bases: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list
            docstring_options:
              # Keras leaves the layers' `call` and the losses' tensors without types.
              warn_missing_types: false
              # Layers document arguments that reach their base class through `**kwargs`.
              warn_unknown_params: false

nav:
  - Home: index.md
  - Installation: installation.md
  - Tutorials:
      - Grading: tutorials/grading.md
      - Translation: tutorials/translation.md
  - Guides:
      - guides/grading.md
      - guides/rater-study.md
      - guides/tfaddle-python.md
      - guides/translation.md
      - guides/calibration.md
      - guides/tfunc-python.md
      - guides/inputs.md
      - guides/training.md
      - guides/runs.md
      - guides/serving.md
      - privacy.md
  - Methods:
      - methods/addle.md
      - methods/cyclegan.md
  - Measurements:
      - benchmarks.md
      - performance.md
  - Reference:
      - reference/commands.md
      - reference/tfaddle.md
      - reference/tfunc.md
      - reference/tfcommon.md
  - Development:
      - architecture.md
      - contributing.md
