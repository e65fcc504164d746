"""No command deletes or overwrites a file that goldmatrix didn't write."""

from goldmatrix.workflow.init import init


def test_init_keeps_links_and_settings_and_copies_no_known_issues(workspace):
    folder = workspace.folder / "new"
    workspace.write("new/golden/tolerances.yml", "limits: {element: 20}")
    (folder / "matrix.schema.json").symlink_to("not-mounted")
    init(folder)
    assert (folder / "matrix.schema.json").is_symlink()
    assert [path.name for path in folder.glob("golden/*.y*ml")] == ["tolerances.yml"]
    (folder / "matrix.yaml").rename(folder / "matrix.yml")
    workspace("init", "new").expect(2, "matrix.yml exists")
