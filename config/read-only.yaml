# The model may read the working directory, and nothing else. `make run` uses this file.
# Try it: doorkeep run --config config/read-only.yaml "Read LICENSE. Who holds the copyright?"
servers:
  files: {bundled: files, root: ., read_only: true}
