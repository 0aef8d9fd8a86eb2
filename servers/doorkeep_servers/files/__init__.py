"""The `files` server. Its imports are lazy, because the search process imports this package and needs none of them."""

from doorkeep_servers import Options
lazy from doorkeep_servers.files.editing import Editor
lazy from doorkeep_servers.files.reading import Reader
lazy from doorkeep_servers.files.workspace import Workspace
lazy from doorkeep_servers.toolkit import Tool


def build_tools(options: Options) -> list[Tool]:
    workspace = Workspace(options)
    reader = Reader(workspace)
    editor = Editor(workspace)
    return [
        Tool(reader.read_file, read_only=True),
        Tool(reader.list_files, read_only=True),
        Tool(reader.find_files, read_only=True),
        Tool(reader.search_files, read_only=True),
        Tool(editor.write_file, preview_function=editor.preview_write, snapshot_function=editor.snapshot_write),
        Tool(editor.edit_file, preview_function=editor.preview_edit, snapshot_function=editor.snapshot_edit),
        Tool(editor.move_file, preview_function=editor.preview_move, snapshot_function=editor.snapshot_move),
        Tool(editor.delete_file, preview_function=editor.preview_delete, snapshot_function=editor.snapshot_delete),
    ]
