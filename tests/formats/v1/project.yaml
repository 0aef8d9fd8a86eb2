tool_search: 'on'
limits: {max_tool_output: 500}
servers:
  probe: {command: sample-server}
  notes: {bundled: memory}
