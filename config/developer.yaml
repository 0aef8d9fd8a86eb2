# For development: reads, source edits and commits are allowed, and other calls need approval. Needs uv and Node.
# Try it: doorkeep explain --config config/developer.yaml files.write_file '{"path": "src/a.py"}'
servers:
  git:
    command: uvx
    args: [mcp-server-git==2026.10.19, --repository, .]
    trust: trusted  # status, diff, log and show are marked read-only, so they need no approval
    # sandbox: {write: [.], read: ["${HOME}/.gitconfig"]}  # on Linux
    rules:
      - deny: git_reset  # always denied, so the model is not offered this tool
      # A commit runs your hooks. If they run the project's code, which the model may edit, remove git_commit.
      - allow: [git_add, git_commit, git_create_branch]
        when: {repo_path: {under: .}}

  files:
    command: npx
    args: [-y, "@modelcontextprotocol/server-filesystem@2026.8.31", .]
    trust: trusted
    # sandbox: {write: [.]}  # on Linux
    rules:
      # Not `under: .`, which would include the Makefile and the CI and editor settings.
      - allow: [write_file, edit_file, create_directory]
        when: {path: {under: src}}
      - allow: [write_file, edit_file, create_directory]
        when: {path: {under: tests}}
      # Git executes commands from .git/hooks and .git/config. move_file has no `path`, so it needs a separate rule.
      - deny: [write_file, edit_file, create_directory]
        when: {path: {under: .git}}
        optional: true  # .git may be absent
      - deny: move_file
        when: {destination: {under: .git}}
        optional: true
      - ask: [read_file, read_text_file, read_media_file]
        when: {path: {matches: "*.env*"}}
      - ask: read_multiple_files
        when: {paths: {matches: "*.env*"}}

  docs:
    command: npx
    args: [-y, "@upstash/context7-mcp@4.7.1"]
    default: deny
    rules:
      # The model writes the query, which is sent to Context7. Allow this only if Context7 may see your code.
      - allow: [resolve-library-id, query-docs]
