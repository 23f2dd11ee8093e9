# What does the instructor's server read from the students' laptops?
# Add --set remote.host=ADDRESS, with this machine's address, and hand out the invitations.
engine: remote
clients: {count: 3}
attacks: [sequences]
