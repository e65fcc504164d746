"""What every part of the controller uses: cells, results, errors, files, YAML and the terminal."""
