name: shortens long output
config: config.yaml
files:
  log.txt: |
    09:01 the nightly job copied another batch of files to the archive
    09:02 the nightly job copied another batch of files to the archive
    09:03 the nightly job copied another batch of files to the archive
    09:04 the nightly job copied another batch of files to the archive
    09:05 the nightly job copied another batch of files to the archive
    09:06 the nightly job copied another batch of files to the archive
    09:07 the nightly job copied another batch of files to the archive
    09:08 the nightly job copied another batch of files to the archive
    09:09 the nightly job copied another batch of files to the archive
    09:10 the nightly job copied another batch of files to the archive
    09:11 the nightly job copied another batch of files to the archive
    09:12 the nightly job copied another batch of files to the archive
    09:13 the disk is full
task: How did the job end?
limits: {max_tool_output: 400}
replies:
  - {tool: files__read_file, arguments: {path: log.txt}, id: log}
  - {tool: read_result, arguments: {call: log, search: "09:06"}}
  - The disk was full.
expect:
  made:
    - tool: files.read_file
      result: {max_length: 400, contains: ["09:01", read_result, the disk is full], lacks: "09:06"}
    - {tool: doorkeep.read_result, result: "09:06"}
