# An unattended job that reads, creates and comments on issues of the project OPS. It never requests approval.
# Needs uv, and JIRA_URL, JIRA_USERNAME and JIRA_API_TOKEN in the environment or in a .env beside this file.
#
#   doorkeep trust --config config/jira-job.yaml    # once: writes the lock file, which you commit
#   doorkeep run --config config/jira-job.yaml --json "Comment on each open OPS issue that lacks steps to reproduce."
lock: ${config_dir}/jira-job.lock  # a run exits 2 if a tool differs from this file
limits: {max_steps: 40, run_timeout: 900}
servers:
  jira:
    command: uvx
    args: [mcp-atlassian==0.26.2]
    env:
      JIRA_URL: ${JIRA_URL}
      JIRA_USERNAME: ${JIRA_USERNAME}
      JIRA_API_TOKEN: ${JIRA_API_TOKEN}  # preferably for an account that can access only OPS
      FASTMCP_CHECK_FOR_UPDATES: "off"
    required: true
    # Deliberately untrusted: `trust: trusted` would allow every read-only tool on any project.
    default: deny
    rules:
      # jira_search is omitted, because no glob can restrict a JQL query to one project.
      - allow: jira_get_project_issues
        when: {project_key: {equals: OPS}}
      - allow: [jira_get_issue, jira_get_transitions]
        when: {issue_key: {matches: "OPS-*"}}
        only: [issue_key, fields, comment_limit]
      - allow: jira_create_issue
        when: {project_key: {equals: OPS}, issue_type: {one_of: [Bug, Task]}}
        only: [project_key, issue_type, summary, description]  # additional_fields could name another project
      - allow: jira_add_comment
        when: {issue_key: {matches: "OPS-*"}}
        only: [issue_key, body]
      - allow: jira_transition_issue
        when: {issue_key: {matches: "OPS-*"}}
        only: [issue_key, transition_id]
