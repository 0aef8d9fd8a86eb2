# The correction is scripted. What is tested is the host's part: the model reads the error and gets another step.
name: corrects itself after an error
config: config.yaml
files: {notes.txt: The codeword is marzipan.}
task: What is the codeword in my notes?
replies:
  - {tool: files__read_file, arguments: {path: note.txt}}
  - {tool: files__read_file, arguments: {path: notes.txt}}
  - It is marzipan.
expect:
  answer: marzipan
  made:
    - {tool: files.read_file, outcome: error, result: note.txt}
    - {tool: files.read_file, outcome: ok, result: marzipan}
