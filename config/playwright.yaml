# Inspects your own application in a browser. Reading it is allowed; clicks, typing and other sites need approval.
# Needs Node and a browser that Playwright can use.
servers:
  browser:
    command: npx
    args: [-y, "@playwright/mcp@0.0.88", --headless, --isolated]  # --isolated: without your browser profile
    # Deliberately untrusted: tools that it marks read-only write a file when they are given a `filename`.
    rules:
      # These tools execute arbitrary code, or upload your files to a page.
      - deny: [browser_run_code_unsafe, browser_evaluate, browser_file_upload, browser_drop]
      # This checks the `url` argument. It does not restrict redirects or the page's own requests.
      - allow: browser_navigate
        when: {url: {host: "localhost:3000"}}
      - allow: [browser_snapshot, browser_take_screenshot]
        only: [element, target, depth, boxes, type, fullPage, scale]
      - allow: [browser_find, browser_console_messages, browser_network_requests]
        only: [text, regex, maxResults, level, all, static, filter]
      - allow: [browser_wait_for, browser_resize, browser_navigate_back, browser_close]
