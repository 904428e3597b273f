site_name: refusal-bench
theme: {name: readthedocs, highlightjs: false}
use_directory_urls: false
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - tutorial.md
  - The three jobs: [audit.md, compare.md, training.md]
  - Your own setup: [models.md, data.md, saes.md, judges.md, tracking.md, scaling.md, python.md, extending.md]
  - The science: [results.md, method.md, claims.md, statistics.md, learned-judge.md, paper.md, limits.md]
  - Reference: [commands.md, suites.md, metrics.md, formats.md, performance.md]
