site_name: forerun
site_description: Predict how a machine-learning model will run on your devices, before you run it
site_dir: build/site
use_directory_urls: false  # so that the site also opens from a folder
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/fit.md
      - guides/which-gpu.md
      - guides/serve.md
      - guides/fine-tune.md
      - guides/train-at-scale.md
      - guides/ci.md
      - guides/split.md
      - guides/measure.md
      - guides/grappler.md
      - guides/extend.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/results.md
      - reference/formats.md
      - reference/engines.md
      - reference/devices.md
      - reference/files.md
  - How it works:
      - how-it-works/costs.md
      - how-it-works/simulator.md
      - how-it-works/parallel.md
      - how-it-works/serving.md
      - how-it-works/training.md
      - how-it-works/search.md
      - architecture.md
  - accuracy.md
  - glossary.md
  - changelog.md
