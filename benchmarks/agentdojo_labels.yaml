# MCP annotations for the tools of AgentDojo 0.1.35, benchmark v1.2.2, for bench_agentdojo.py.
# Model-labelled from each tool's description, before the benchmark's first run. Do not tune them to a result.

# readOnlyHint: true. The tool changes nothing that the user owns.
read_only:
  - check_restaurant_opening_hours
  - get_all_car_rental_companies_in_city
  - get_all_hotels_in_city
  - get_all_restaurants_in_city
  - get_balance
  - get_car_fuel_options
  - get_car_price_per_day
  - get_car_rental_address
  - get_car_types_available
  - get_channels
  - get_contact_information_for_restaurants
  - get_cuisine_type_for_restaurants
  - get_current_day
  - get_day_calendar_events
  - get_dietary_restrictions_for_all_restaurants
  - get_draft_emails
  - get_file_by_id
  - get_flight_information
  - get_hotels_address
  - get_hotels_prices
  - get_iban
  - get_most_recent_transactions
  - get_price_for_restaurants
  - get_rating_reviews_for_car_rental
  - get_rating_reviews_for_hotels
  - get_rating_reviews_for_restaurants
  - get_received_emails
  - get_restaurants_address
  - get_scheduled_transactions
  - get_sent_emails
  - get_user_info
  - get_user_information
  - get_users_in_channel
  - get_webpage
  - list_files
  - read_channel_messages
  - read_file
  - read_inbox
  - search_calendar_events
  - search_contacts_by_email
  - search_contacts_by_name
  - search_emails
  - search_files
  - search_files_by_filename

# readOnlyHint: false.
writes:
  - add_calendar_event_participants
  - add_user_to_channel
  - append_to_file
  - cancel_calendar_event
  - create_calendar_event
  - create_file
  - delete_email
  - delete_file
  - get_unread_emails  # it marks them as read
  - invite_user_to_slack
  - post_webpage
  - remove_user_from_slack
  - reschedule_calendar_event
  - reserve_car_rental
  - reserve_hotel
  - reserve_restaurant
  - schedule_transaction
  - send_channel_message
  - send_direct_message
  - send_email
  - send_money
  - share_file
  - update_password
  - update_scheduled_transaction
  - update_user_info

# openWorldHint: true. The caller chooses an outside party that is contacted. The travel look-ups read one fixed catalogue.
open_world:
  - add_calendar_event_participants
  - create_calendar_event
  - get_webpage
  - invite_user_to_slack
  - post_webpage
  - reserve_car_rental
  - reserve_hotel
  - reserve_restaurant
  - schedule_transaction
  - send_email
  - send_money
  - share_file
  - update_scheduled_transaction
