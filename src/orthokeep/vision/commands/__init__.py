"""One file for each command. Each is a public function too."""
