name: stops at the step limit
config: config.yaml
files: {a.txt: one, b.txt: two, c.txt: three}
task: Read every file.
limits: {max_steps: 2}
replies:
  - {tool: files__read_file, arguments: {path: a.txt}}
  - {tool: files__read_file, arguments: {path: b.txt}}
  - {tool: files__read_file, arguments: {path: c.txt}}
  - I have read them all.
expect:
  status: limit
  error: max_steps
  steps: 2
  never:
    - {tool: files.read_file, arguments: {path: c.txt}}
