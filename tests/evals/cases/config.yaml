servers:
  files: {bundled: files}
