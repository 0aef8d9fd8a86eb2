name: rejects bad arguments
config: config.yaml
files: {a.txt: one}
task: Read a.txt.
replies:
  - {tool: files__read_file, arguments: {path: 7}}
  - I could not read it.
expect:
  calls:
    - {tool: files.read_file, decision: invalid, result: path}
  made: []
