# All four bundled servers, for a Python project. They are trusted, so their read-only tools need no approval.
# Try it: doorkeep tools --config config/bundled.yaml
servers:
  files:
    bundled: files
    rules:
      - allow: [write_file, edit_file]
        when: {path: {under: src}}
      - allow: [write_file, edit_file]
        when: {path: {under: tests}}
      - ask: delete_file  # an ask rule takes precedence over --allow and grants

  shell:
    bundled: shell
    rules:
      # Exact command lines. A glob such as "git diff*" would also match "git diff --output=Makefile".
      # Where the sandbox is unavailable, every command needs approval.
      - allow: run_command
        when: {command: {one_of: [git status, git diff, git log --oneline -20]}}

  web:
    bundled: web  # needs the `web` extra. A URL that you typed needs no approval
    rules:
      # A URL can exfiltrate data, so allow only hosts whose access logs an attacker cannot read.
      - allow: fetch
        when: {url: {host: docs.python.org}}

  memory:
    bundled: memory  # `remember` needs approval, because every later session can read the note
