site_name: collectives
site_dir: build/site
use_directory_urls: false # so that the site opens from a folder
hooks: [make/site_hooks.py]
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: examples/
nav:
  - index.md
  - Ways in: [torch-backend.md, jax.md, weight-sync.md, coming-from.md]
  - Operations: [operations.md, values.md, numerics.md, routing.md]
  - Ranks: [groups.md, faults.md, transports.md, workers.md, testing.md]
  - Meshes: [sharding.md, layers.md]
  - Look-up: [reference.md, cli.md, performance.md, hardware.md]
  - Inside: [plugins.md, architecture.md]
