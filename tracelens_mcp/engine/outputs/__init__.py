"""Files for people and other programs: the report, pictures, workbooks, traces and scripts."""
