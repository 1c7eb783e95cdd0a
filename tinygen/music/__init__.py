"""Music as text: the event encoding, MIDI files in and out, and piano rolls."""
