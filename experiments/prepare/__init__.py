"""From a plan to what the studies are handed: model → direction → SAEs → features. This package loads torch."""
