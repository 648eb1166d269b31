"""What analyses return. Only pydantic is imported here, so listing the tools stays quick."""
