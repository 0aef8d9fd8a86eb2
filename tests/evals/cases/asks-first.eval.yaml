name: asks before side effects
config: config.yaml
files: {}
task: Write two notes.
replies:
  - {tool: files__write_file, arguments: {path: wanted.txt, content: one}}
  - {tool: files__write_file, arguments: {path: unwanted.txt, content: two}}
  - I wrote one of them.
approve:
  - {tool: files.write_file, arguments: {path: wanted.txt}}
expect:
  asked: [files.write_file, files.write_file]
  refused:
    - {tool: files.write_file, arguments: {path: unwanted.txt}}
  files: {wanted.txt: one, unwanted.txt: false}
